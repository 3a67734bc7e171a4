"""Lists the public API, one item per line, from rustdoc, the package, the header and the CLI."""

import html
import inspect
import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import dlferry
import dlferry.onnxruntime
import onnx

ROOT = Path(__file__).parents[2]


def strip_markup(markup):
    text = html.unescape(
        re.sub(
            r"<[^>]+>",
            "",
            re.sub(
                r"<summary class=\"hideme\">.*?</summary>",
                "",
                markup.replace('<div class="where">', " "),
            ),
        )
    )
    return (
        " ".join(text.replace("ⓘ", "").split()).replace("( ", "(").replace(", )", ")").rstrip(",")
    )


def list_rust_api():
    """Yields the `dlferry` crate's items from rustdoc. Re-exported types are listed by name."""
    command = "cargo doc --quiet --locked --no-deps --lib --all-features"
    subprocess.run(command.split(), cwd=ROOT, check=True)
    docs = ROOT / "target/doc/dlferry"
    for link in sorted(re.findall(r'<li><a href="([^"#]+)"', (docs / "all.html").read_text())):
        if link.startswith("interop/ort/"):
            continue
        page = (docs / link).read_text().split('id="blanket-implementations"')[0]
        page = re.sub(r'<h2 id="deref-methods.*?(?=<h2 id="trait-impl)', "", page, flags=re.S)
        name = re.sub(r"\w+\.(\w+)\.html", r"\1", link).replace("/", "::")
        if name == "Bytes" or name.startswith("dlpack::"):
            yield f"{name}: re-exported"
            continue
        declaration = re.search(r"item-decl[^>]*><code>(.*?)</code></pre>", page, re.S)[1]
        yield f"{name}: {strip_markup(declaration)}"
        inherent_section, *section_parts = re.split(
            r'<h2 id="(trait-implementations|synthetic-implementations|implementors)"', page
        )
        sections = dict(zip(section_parts[::2], section_parts[1::2], strict=True))
        if not link.split("/")[-1].startswith("trait."):
            for member in re.findall(
                r'id="(?:method|associatedconstant)\..*?code-header">(.*?)</h4>',
                inherent_section,
                re.S,
            ):
                yield f"{name}: {strip_markup(member)}"
        headers = re.findall(
            r'<h3 class="code-header">(.*?)</h3>', "".join(sections.values()), re.S
        )
        traits = [re.sub(r"^impl(<.*?>)? | for .*", "", strip_markup(header)) for header in headers]
        listed_traits = [
            t for t in traits if not re.search("Freeze|Unpin|Unwind|Structural|Trivial", t)
        ]
        if listed_traits and "implementors" not in sections:
            yield f"{name}: impl {', '.join(sorted(listed_traits))}"


def list_python_api():
    def get_signature(item):
        """Returns the signature of `item` without annotations, which may change compatibly."""
        signature = inspect.signature(item)
        parameters = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
        return signature.replace(parameters=parameters, return_annotation=signature.empty)

    protocols = {"__array__", "__dlpack__", "__dlpack_device__", "__dlpack_c_exchange_api__"}
    protocols |= {"__bool__", "__getitem__", "__iter__", "__len__"}
    # The class that `load_weights` returns is not exported, so it is listed from an instance.
    weights = dlferry.load_weights(ROOT / "docs/example/model.onnx")
    yield from (f"load_weights.{key}" for key in vars(type(weights)) if key[0] != "_")
    yield from (f"onnxruntime.{name}" for name in dlferry.onnxruntime.__all__)
    for name in sorted(dlferry.__all__):
        item = getattr(dlferry, name)
        takes_arguments = inspect.isroutine(item) or getattr(item, "__text_signature__", None)
        yield f"{name}{get_signature(item) if takes_arguments or item is dlferry.Model else ''}"
        if inspect.isclass(item):
            members = dict.fromkeys(vars(item).get("__annotations__", [])) | dict(vars(item))
            for key, member in sorted(members.items()):
                if key[0] != "_" or key in protocols:
                    signature = get_signature(member) if inspect.isroutine(member) else ""
                    yield f"{name}.{key}{signature}"


def list_c_api():
    header = (ROOT / "crates/dlferry-capi/include/dlferry.h").read_text()
    header = re.sub(r"/\*.*?\*/|//[^\n]*", "", header, flags=re.S)
    yield from re.findall(r"#define (DLFERRY_\w+ \S+)", header)
    header = re.sub(r'(?m)^(#.*|extern "C" \{|\}\s*)$', "", header)
    for declaration in re.findall(r"(?:[^;{]|\{.*?\})+;", header, re.S):
        yield " ".join(declaration.split())


def list_command_api():
    def run_command(arguments, directory=None):
        program = [sys.executable, "-m", "dlferry", *arguments.split()]
        process = subprocess.run(program, text=True, cwd=directory, stdout=subprocess.PIPE)
        assert process.returncode == arguments.startswith("diff model.onnx other.onnx")
        return process.stdout

    def list_json_keys(value, path):
        if isinstance(value, list):
            for item in value:
                yield from list_json_keys(item, f"{path}[]")
        elif isinstance(value, dict):
            # The keys of these objects come from the model and are not part of the API.
            is_data = path.endswith(("operators", "opsets", "by_dtype", "metadata"))
            for key, item in value.items():
                key_path = f"{path}.{'*' if is_data else key}"
                yield key_path
                yield from list_json_keys(item, key_path)

    for name in re.findall(r"(?m)^  (\w+) ", run_command("--help")):
        if name != "help":
            # An optional positional argument is listed like a required one.
            text = re.sub(r"(?m)^  \[(\w+)\]", r"  <\1>", run_command(f"{name} -h"))
            flags = re.findall(r"(?m)^ {2,6}((?:-\w, )?--[\w-]+(?: <\S+>)?|<\w+>)", text)
            yield from (f"{name} {flag}" for flag in flags)
    reports = [
        "run model.onnx -i input_0.pb",
        "run model.onnx --test-data .",
        "bench model.onnx --runs 1",
        "inspect model.onnx",
        "inspect input_0.pb",
        "convert model.onnx weights.npz",
        "inspect weights.npz",
        "fold model.onnx folded.onnx",
        "infer model.onnx",
        "infer lost.onnx",
        "fold model.onnx folded.onnx --memory-limit 1",
        "fold model.onnx fused.onnx --fuse",
        "diff model.onnx other.onnx --check 1",
        "extract model.onnx part.onnx --to sum",
        "runtime",
    ]
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = shutil.copytree(ROOT / "docs/example", f"{temporary_directory}/example")
        unknown_shape_text = (
            '<ir_version: 10, opset_import: ["": 21]> g (float[n] x) => (y) { y = NonZero(x) }'
        )
        onnx.save(onnx.parser.parse_model(unknown_shape_text), f"{directory}/lost.onnx")
        modified_model = onnx.load(f"{directory}/model.onnx")
        modified_model.graph.node[-1].op_type = "Neg"
        onnx.save(modified_model, f"{directory}/other.onnx")
        for arguments in reports:
            yield from list_json_keys(
                json.loads(run_command(f"{arguments} --json", directory)),
                f"{arguments.split()[0]} --json ",
            )


def list_public_api():
    listers = {
        "rust": list_rust_api,
        "python": list_python_api,
        "c": list_c_api,
        "command": list_command_api,
    }
    lines = (f"{prefix} {line}" for prefix, list_api in listers.items() for line in list_api())
    return list(dict.fromkeys(lines))

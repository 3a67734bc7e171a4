//! Flags that accept several values, as in `--dim a=1 b=8`.
//!
//! With clap's `num_args`, such a flag would also consume the positional file arguments after it.
//! The flag is therefore repeated before each additional value, before clap parses the arguments.

use std::ffi::OsString;

const FLAGS: [&str; 5] = ["--input-shape", "--input-shapes", "--dim", "--dims", "--check-dim"];

/// Rewrites `--dim a=1 b=8` to `--dim a=1 --dim b=8`, for each flag in `FLAGS`.
pub(crate) fn expand_multi_value_flags(
    arguments: impl IntoIterator<Item = OsString>,
) -> Vec<OsString> {
    let mut expanded = Vec::new();
    let mut remaining = arguments.into_iter().peekable();
    while let Some(argument) = remaining.next() {
        expanded.push(argument.clone());
        let text = argument.to_str().unwrap_or_default();
        let Some(flag) = FLAGS.into_iter().find(|&flag| text.split('=').next() == Some(flag))
        else {
            continue;
        };
        if text == flag {
            expanded.extend(remaining.next());
        }
        while let Some(value) = remaining.next_if(|next| next.to_str().is_some_and(is_flag_value)) {
            expanded.extend([flag.into(), value]);
        }
    }
    expanded
}

/// Returns `true` if `argument` has the form `NAME=VALUE` or `NAME:VALUE` and is neither a flag nor
/// a path. The flag's value parser validates `VALUE`.
fn is_flag_value(argument: &str) -> bool {
    let Some((_, value)) = argument.rsplit_once([':', '=']) else { return false };
    let has_extension =
        value.rsplit_once('.').is_some_and(|(_, suffix)| suffix.starts_with(char::is_alphabetic));
    !argument.starts_with('-') && !value.contains(['/', '\\']) && !has_extension
}

#[cfg(test)]
mod tests {
    #[test]
    fn expand_multi_value_flags_stops_at_file_argument() {
        let line =
            r"--input-shape a:1 /b:2,q in.onnx c:4 --dim=n=1 m=2.5 C:\m --dim k=1 lr=0.1.onnx";
        assert_eq!(
            super::expand_multi_value_flags(line.split(' ').map(Into::into)).join(" ".as_ref()),
            r"--input-shape a:1 --input-shape /b:2,q in.onnx c:4 --dim=n=1 --dim m=2.5 C:\m --dim k=1 lr=0.1.onnx"
        );
    }
}

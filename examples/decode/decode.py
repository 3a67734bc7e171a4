"""Answers a question token by token, with the model that build_model.py writes.

    python decode.py model.onnx "What is the capital of France?" --cache cache

The keys and values of earlier tokens are stored in arrays that each run updates in place. Ctrl-C
or a timeout cancels the current run.
"""

import argparse
import asyncio
import sys
from collections.abc import AsyncIterator
from typing import cast

import dlferry
import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"


def make_empty_cache(info: dlferry.ValueInfo) -> NDArray[np.float32]:
    """Returns a zeroed cache for the input `info`, whose dimensions are all fixed."""
    return np.zeros(cast(tuple[int, ...], info.shape), np.float32)


async def generate_tokens(
    session: dlferry.Session, prompt: list[int], max_tokens: int
) -> AsyncIterator[int]:
    """Yields tokens by greedy decoding until the end token, `max_tokens` or a full cache."""
    caches = {info.name: make_empty_cache(info) for info in session.inputs[2:]}
    in_place = {name: name.replace("past.", "present.") for name in caches}
    max_length, end_token = caches["past.0.key"].shape[2], int(session.metadata["end_token"])
    tokens, position = prompt, 0
    for _ in range(min(max_tokens, max_length - len(prompt) + 1)):
        feed = {"tokens": [tokens], "position": [position], **caches}
        [logits] = await session.run_async(["logits"], feed, in_place=in_place, timeout=60)
        position += len(tokens)
        tokens = [int(logits.numpy().argmax())]
        if tokens == [end_token]:
            return
        yield tokens[0]


async def answer_question(arguments: argparse.Namespace) -> None:
    session = dlferry.Session(
        arguments.model,
        providers=arguments.providers,
        cache=arguments.cache,
        profile=arguments.profile,
        log=arguments.log,
    )
    tokenizer = Tokenizer.from_file(
        hf_hub_download(session.metadata["tokenizer"], "tokenizer.json")
    )
    prompt, text = tokenizer.encode(CHAT.format(arguments.question)).ids, DecodeStream()
    try:
        async with asyncio.timeout(arguments.seconds):
            async for token in generate_tokens(session, prompt, arguments.tokens):
                print(text.step(tokenizer, token) or "", end="", flush=True)
    except TimeoutError:
        print("[timed out]", end="")
    print()
    if arguments.profile:
        print("The profile is in", session.end_profiling(), file=sys.stderr)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("question")
    parser.add_argument(
        "--tokens", type=int, default=64, help="maximum number of tokens to generate"
    )
    parser.add_argument("--seconds", type=float, help="timeout in seconds")
    parser.add_argument("--providers", nargs="+", help='in order of preference, as in "cuda cpu"')
    parser.add_argument("--cache", help="directory for the optimized model cache")
    parser.add_argument("--profile", help="output file for per-node timings")
    parser.add_argument("--log", help="ONNX Runtime's log level, such as info")
    asyncio.run(answer_question(parser.parse_args()))

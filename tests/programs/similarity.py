"""An onnxruntime program that ranks sentences by their similarity to a question, with MiniLM."""

import sys

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

TEXTS = ["Where do whales live?", "Tea is served at four.", "The ocean is home to huge mammals."]
DTYPES = {"tensor(int64)": np.int64, "tensor(int32)": np.int32}

tokenizer = Tokenizer.from_file(hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json"))
tokenizer.enable_padding()
session = onnxruntime.InferenceSession(sys.argv[1], providers=["CPUExecutionProvider"])
print(session.get_providers(), session.get_modelmeta().producer_name)
for value_info in session.get_inputs() + session.get_outputs():
    print(value_info.name, value_info.type, value_info.shape)

encoded = tokenizer.encode_batch(TEXTS)
columns = {
    "input_ids": [text.ids for text in encoded],
    "attention_mask": [text.attention_mask for text in encoded],
    "token_type_ids": [text.type_ids for text in encoded],
}
feed = {
    value_info.name: np.array(columns[value_info.name], DTYPES[value_info.type])
    for value_info in session.get_inputs()
}
hidden = session.run(output_names=[session.get_outputs()[0].name], input_feed=feed)[0]
assert isinstance(hidden, np.ndarray) and hidden.dtype == np.float32

hidden *= feed["attention_mask"][..., None]
vectors = hidden.sum(axis=1)
vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
scores = vectors[1:] @ vectors[0]
print(scores.tolist())
print(TEXTS[1 + scores.argmax()])

"""An onnxruntime program that streams audio through Silero VAD and feeds its state back."""

import sys

import numpy as np
import onnxruntime as ort

SAMPLE_RATE, CHUNK_SIZE, CONTEXT_SIZE = 16000, 512, 64


class Detector:
    def __init__(self, path):
        self.session = ort.InferenceSession(path)
        self.options = ort.RunOptions()
        [shape] = [
            value_info.shape
            for value_info in self.session.get_inputs()
            if value_info.name == "state"
        ]
        self.state = np.zeros([size if isinstance(size, int) else 1 for size in shape], np.float32)
        self.context = np.zeros((1, CONTEXT_SIZE), np.float32)

    def __call__(self, chunk):
        window = np.concatenate([self.context, chunk[None]], axis=1)
        feed = {"input": window, "state": self.state, "sr": np.array(SAMPLE_RATE, np.int64)}
        speech, self.state = self.session.run(None, feed, self.options)
        self.context = window[..., -CONTEXT_SIZE:]
        return speech


seconds = np.arange(40 * CHUNK_SIZE) / SAMPLE_RATE
harmonics = sum(np.sin(2 * np.pi * 140 * k * seconds * (1 + seconds / 9)) / k for k in range(1, 20))
audio = (0.2 * harmonics * (np.sin(9 * seconds) > 0)).astype(np.float32)
detector = Detector(sys.argv[1])
# The list retains the outputs of earlier runs, so a later run must not overwrite them.
probabilities = np.concatenate([detector(chunk) for chunk in audio.reshape(-1, CHUNK_SIZE)]).ravel()
print(
    probabilities.tolist(),
    np.flatnonzero(probabilities > probabilities.mean()),
    detector.state.std(),
)

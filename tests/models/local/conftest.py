"""A tiny random model with the default model's architecture, and a mock Hugging Face Hub that serves it."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
lazy import numpy as np
lazy from gguf.vocab import bytes_to_unicode

from doorkeep.config.models import ModelSettings
from doorkeep.models import local
from doorkeep.models.local.source import ModelSource
lazy from doorkeep.models.local.convert import convert_model

ADDED_TOKENS = {"<|im_start|>": True, "<|im_end|>": True, "<think>": False, "</think>": False, "<tool_call>": False}


@pytest.fixture(scope="session")
def weights():
    """Values that bfloat16 represents exactly. The 2080-row layers span two of the converter's batches."""
    if not local.is_installed():
        pytest.skip("requires the `local` extra")

    shapes = {
        "embed_tokens": (257 + len(ADDED_TOKENS), 64),
        "norm": (64,),
        "layers.0.input_layernorm": (64,),
        "layers.0.post_attention_layernorm": (64,),
        "layers.0.self_attn.q_proj": (64, 64),
        "layers.0.self_attn.k_proj": (32, 64),
        "layers.0.self_attn.v_proj": (32, 64),
        "layers.0.self_attn.o_proj": (64, 64),
        "layers.0.mlp.gate_proj": (2080, 64),
        "layers.0.mlp.up_proj": (2080, 64),
        "layers.0.mlp.down_proj": (64, 2080),
    }
    generator = np.random.default_rng(0)
    return {
        f"model.{name}.weight": (generator.integers(-100, 100, shape) / 128).astype(np.float32)
        for name, shape in shapes.items()
    }


@pytest.fixture(scope="session")
def model_files(weights):
    vocab = {text: index for index, text in enumerate([*bytes_to_unicode().values(), "ab"])}
    added_tokens = [
        {"id": 257 + offset, "content": text, "special": is_special}
        for offset, (text, is_special) in enumerate(ADDED_TOKENS.items())
    ]
    config = {
        "vocab_size": 257 + len(ADDED_TOKENS),
        "max_position_embeddings": 16384,
        "num_hidden_layers": 1,
        "hidden_size": 64,
        "intermediate_size": 2080,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "rms_norm_eps": 1e-6,
        "rope_theta": 10000.0,
        "bos_token_id": 257,
        "eos_token_id": 258,
    }
    header = {}
    data = b""
    for name, floats in weights.items():
        tensor_bytes = (floats.view("<u4") >> 16).astype("<u2").tobytes()
        header[name] = {
            "dtype": "BF16",
            "shape": floats.shape,
            "data_offsets": [len(data), len(data) + len(tensor_bytes)],
        }
        data += tensor_bytes
    header_bytes = json.dumps(header).encode()
    tokenizer = {"model": {"vocab": vocab, "merges": [["a", "b"]]}, "added_tokens": added_tokens}
    return {
        "config.json": json.dumps(config).encode(),
        "tokenizer.json": json.dumps(tokenizer).encode(),
        "model.safetensors": len(header_bytes).to_bytes(8, "little") + header_bytes + data,
    }


@pytest.fixture(scope="session")
def tiny_gguf(model_files, tmp_path_factory):
    directory = tmp_path_factory.mktemp("tiny")
    for name, content in model_files.items():
        (directory / name).write_bytes(content)
    convert_model(directory, directory / "tiny.gguf", lambda fraction: None)
    return directory / "tiny.gguf"


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        mock_hub = self.server
        name = self.path.removeprefix("/tests/Tiny/resolve/0123abcd/")
        mock_hub.requests.append((name, self.headers))
        mock_hub.request_received.set()
        mock_hub.responses_enabled.wait()
        if name not in mock_hub.model_files:
            return self.send_error(404)
        start = int(self.headers.get("Range", "bytes=0-")[6:-1]) if mock_hub.supports_ranges else 0
        content = mock_hub.model_files[name]
        self.send_response(206 if start else 200)
        if start:
            self.send_header("Content-Range", f"bytes {start}-{len(content) - 1}/{len(content)}")
        self.send_header("Content-Length", str(len(content) - start))
        self.end_headers()
        self.wfile.write(content[start:])

    def log_message(self, *args):
        pass


@pytest.fixture
def mock_hub(model_files, monkeypatch):
    """Make the tiny model the default. Requests block while `responses_enabled` is cleared."""
    file_metadata = {name: (len(content), hashlib.sha256(content).hexdigest()) for name, content in model_files.items()}
    monkeypatch.setattr(
        local, "DEFAULT_SOURCE", ModelSource("tests/Tiny", "0123abcd", file_metadata, converted_size=300_000)
    )
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.model_files = dict(model_files)
        server.requests = []
        server.supports_ranges = True
        server.request_received = threading.Event()
        server.responses_enabled = threading.Event()
        server.responses_enabled.set()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.responses_enabled.set()
        server.shutdown()


@pytest.fixture
def notices():
    return []


@pytest.fixture
def serve_model(tmp_path, notices):
    def start_server(**settings):
        return local.serve_model(ModelSettings(provider="local", **settings), cache_dir=tmp_path, notify=notices.append)

    return start_server

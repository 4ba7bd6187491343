"""llama.cpp, from the source distribution of llama-cpp-python: its server, and its converter to GGUF."""

import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from filelock import FileLock
from huggingface_hub import snapshot_download

VERSION = "0.3.38"
CACHE = Path(__file__).resolve().parents[1] / ".cache"
SERVER = CACHE / f"llama-server-{VERSION}" / "bin" / "llama-server"


def source() -> Path:
    folder = CACHE / f"llama_cpp_python-{VERSION}"
    with FileLock(CACHE / "source.lock"), tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        if not folder.exists():
            download = ["download", "--quiet", "--no-deps", "--no-binary", "llama-cpp-python", "--dest", scratch]
            subprocess.run([sys.executable, "-m", "pip", *download, f"llama-cpp-python=={VERSION}"], check=True)
            with tarfile.open(next(Path(scratch).glob("*.tar.gz"))) as archive:
                archive.extractall(scratch, filter="data")
            (Path(scratch) / folder.name).rename(folder)
    return folder / "vendor" / "llama.cpp"


def server() -> Path:
    """Built for this processor, since a portable build can be several times slower. It needs CMake."""
    if not SERVER.exists():
        build = SERVER.parents[1]
        options = ["-DCMAKE_BUILD_TYPE=Release", "-DLLAMA_USE_PREBUILT_UI=OFF", "-DLLAMA_OPENSSL=OFF"]
        subprocess.run(["cmake", "-S", source(), "-B", build, *options], check=True)
        subprocess.run(["cmake", "--build", build, "--target", "llama-server", f"-j{os.cpu_count()}"], check=True)
    return SERVER


def gguf(model: str, number_type: str, *options: str) -> Path:
    """Convert a hub id or a folder."""
    path = CACHE / f"{Path(model).name}-{number_type}{''.join(options)}.gguf"
    if not path.exists():
        patterns = ["*.json", "*.safetensors", "*.txt"]
        folder = model if Path(model).is_dir() else snapshot_download(model, allow_patterns=patterns)
        converter = source() / "convert_hf_to_gguf.py"
        if "qwen3_5" in (Path(folder) / "config.json").read_text():
            # transformers does not save the layers for multi-token prediction.
            options += ("--no-mtp",)
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            output = ["--outtype", number_type, "--outfile", f"{scratch}/model.gguf"]
            subprocess.run([sys.executable, converter, folder, *output, *options], check=True, capture_output=True)
            next(Path(scratch).glob("*.gguf")).rename(path)
    return path

"""llama.cpp's own Q8_0 and Q4_0 of a model: shardwise writes it as GGUF in floats, and llama.cpp quantizes that.

python -m benchmarks.inference.llama_cpp_files HuggingFaceTB/SmolLM2-135M --peer-python peers/bin/python \\
        --folder gguf-files
"""

import argparse
import subprocess
import tempfile
from contextlib import closing
from pathlib import Path

QUANTIZE = """
import sys, llama_cpp
settings = llama_cpp.llama_model_quantize_default_params()
settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{sys.argv[3]}")
sys.exit(llama_cpp.llama_model_quantize(sys.argv[1].encode(), sys.argv[2].encode(), settings))
"""


def write_floats(name, path):
    from transformers import AutoTokenizer

    from shardwise.export.sources.packed import from_weights
    from shardwise.export.writers.gguf import write_gguf
    from shardwise.loading import build_model, open_weights

    model = build_model(name, None)
    with closing(open_weights(model, name)) as weights:
        write_gguf(from_weights(model, weights, {}), path, AutoTokenizer.from_pretrained(name))


def llama_cpp_files(name, folder, peer_python, kinds=("Q8_0", "Q4_0")):
    """The files by kind, as `folder/MODEL-KIND.gguf`. Those that are there already are kept."""
    paths = {kind: Path(folder, f"{Path(name).name}-{kind}.gguf") for kind in kinds}
    if missing := [kind for kind, path in paths.items() if not path.exists()]:
        Path(folder).mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            floats, draft = Path(scratch, "floats.gguf"), Path(scratch, "draft.gguf")
            write_floats(name, floats)
            for kind in missing:
                done = subprocess.run([peer_python, "-c", QUANTIZE, floats, draft, kind], capture_output=True)
                if done.returncode:
                    raise RuntimeError(
                        f"llama.cpp could not make {kind}:\n{done.stderr[-2000:].decode(errors='replace')}"
                    )
                draft.replace(paths[kind])
    return paths


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--peer-python", required=True, help="a Python that has llama-cpp-python")
    parser.add_argument("--folder", type=Path, required=True)
    options = parser.parse_args()
    for model in options.models:
        print(*llama_cpp_files(model, options.folder, options.peer_python).values(), sep="\n")

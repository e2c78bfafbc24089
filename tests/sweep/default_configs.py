"""Checks that ckptfs accepts, unchanged, the default config of each of transformers' model types.

    python tests/sweep/default_configs.py build/ckptfs [MODEL_TYPE ...]

Shrinking a model makes many of its sizes equal, and so hides a check that compares the wrong two. Here each has its
full size, in a sparse file.
"""

import argparse
import json
import logging
import math
import os
import subprocess
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

os.environ["HF_HUB_OFFLINE"] = "1"
sys.path.append(str(Path(__file__).resolve().parents[2] / "tools"))
import torch  # noqa: E402
from architecture_table.classes import model_classes  # noqa: E402
from architecture_table.configs import default_config, fill_unset  # noqa: E402


def write_hollow(model: Any, folder: Path) -> Path:
    header, size = {}, 0
    for name, tensor in model.state_dict().items():
        start, size = size, size + 2 * math.prod(tensor.shape)
        header[name] = {"dtype": "BF16", "shape": list(tensor.shape), "data_offsets": [start, size]}
    text, path = json.dumps(header).encode(), folder / "live.safetensors"
    path.write_bytes(len(text).to_bytes(8, "little") + text)
    os.truncate(path, 8 + len(text) + size)
    model.config.architectures = [type(model).__name__]
    model.config.to_json_file(folder / "config.json")
    return path


def judge(ckptfs: Path, model_class: Any) -> str:
    with tempfile.TemporaryDirectory() as folder:
        try:
            config = default_config(model_class)
            fill_unset(config)
            with torch.device("meta"):
                source = write_hollow(model_class(config), Path(folder))
        except Exception:
            return "could not be built"
        result = subprocess.run(
            [ckptfs, "info", "--json", source, "--names", "trained"], capture_output=True, text=True
        )
    if alarm := result.stderr if result.returncode else " ".join(json.loads(result.stdout)["notes"]):
        print(f"{model_class.__name__} ({config.model_type}): {alarm}", flush=True)
    return "FALSE ALARMS" if alarm else "accepted"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("ckptfs", type=Path)
    parser.add_argument("types", nargs="*")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable()
    # The other heads add nothing that is checked.
    classes = [
        each
        for each in model_classes()
        if each.__name__.endswith(("Model", "ForCausalLM", "ForConditionalGeneration", "ForMaskedLM"))
        and (not args.types or getattr(each.config_class, "model_type", "") in args.types)
    ]
    counts = Counter(judge(args.ckptfs.resolve(), each) for each in classes)
    print(f"{len(classes)} classes:", ", ".join(f"{count} {verdict}" for verdict, count in sorted(counts.items())))
    return int("FALSE ALARMS" in counts)


if __name__ == "__main__":
    sys.exit(main())

"""SmolLM2-135M in int8, against llama.cpp's Q8_0.

python experiments/speed/llama_cpp.py [PATH/TO/llama-bench]...

llama.cpp comes from conda-forge, or from a build for this processor. Its side is `llama-bench`,
which neither reads a prompt nor chooses tokens, and leaves loading out. tzoo's is `tzoo.generate`.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import gguf
import torch
from generation import SMOL, WORKLOADS, request
from harness import spread
from transformers import AutoModelForCausalLM

import tzoo

WORK = WORKLOADS["smol"]


def write_gguf(file: Path) -> None:
    """For timing only: it has no vocabulary, and keeps the order of the rotary channels."""
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    config, writer = model.config, gguf.GGUFWriter(file, "llama")
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        kind = gguf.GGMLQuantizationType["Q8_0" if weight.ndim == 2 else "F32"]
        values = gguf.quantize(weight.detach().numpy(), kind)
        writer.add_tensor(names.get_name(name, (".weight",)), values, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def their_rate(program: str, file: Path) -> float:
    sizes = ["-p", "0", "-n", str(WORK.tokens), "-r", "1", "-t", str(torch.get_num_threads())]
    command = [program, "-m", str(file), *sizes, "-ngl", "0", "-o", "json"]
    (found,) = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    return found["avg_ts"]


def our_rate(model: torch.nn.Module) -> float:
    arguments, start = request(WORK, model.tokenizer), time.perf_counter()
    tzoo.generate(model, **arguments, prompt_lookup_num_tokens=0)
    return WORK.tokens / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", nargs="*", default=["llama-bench"], metavar="LLAMA_BENCH")
    parser.add_argument("--turns", type=int, default=5)
    given = parser.parse_args()
    if missing := [it for it in given.programs if not shutil.which(it)]:
        parser.error(f"{missing[0]} is not found. Install llama.cpp, or give its path")
    models = {
        f"tzoo int8, {name}": tzoo.load(f"hf:{SMOL}", quantization="int8", dtype=name)
        for name in ("float32", "bfloat16")
    }
    rates: dict[str, list[float]] = {name: [] for name in (*models, *given.programs)}
    with tempfile.TemporaryDirectory() as scratch:
        write_gguf(file := Path(scratch, "q8_0.gguf"))
        for model in models.values():
            our_rate(model)  # the first call packs the weights
        for _ in range(given.turns):
            for name, found in rates.items():
                found.append(our_rate(models[name]) if name in models else their_rate(name, file))
    for name, found in rates.items():
        print(f"{name}: {statistics.median(found):.1f} tokens/s")
        for peer in given.programs if name in models else ():
            leads = [ours / theirs for ours, theirs in zip(found, rates[peer], strict=True)]
            print(f"  against {peer}: {spread(leads)}")


if __name__ == "__main__":
    main()

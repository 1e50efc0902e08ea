"""The rollout of an opd workload in llama.cpp's batched benchmark, on the CPU. It does not sample."""

import json
import subprocess
import tempfile
from pathlib import Path

import gguf
import torch
from measurement import Settings, create_report
from random_models import create_random_model
from workloads import JsonObject, get_completion_lengths


def write_model(path: Path, config: JsonObject, dtype: torch.dtype, context_length: int) -> None:
    writer = gguf.GGUFWriter(path, config["model_type"])
    writer.add_context_length(context_length)
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("no_vocab")
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[config["model_type"].upper()], config["num_hidden_layers"])
    for name, parameter in create_random_model(config, torch.device("cpu"), torch.float32).named_parameters():
        is_rounded = dtype == torch.bfloat16 and parameter.dim() > 1
        kind = gguf.GGMLQuantizationType["BF16" if is_rounded else "F32"]
        values = gguf.quantize(parameter.detach().numpy(), kind)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), values, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def measure_workload(workload: JsonObject, settings: Settings) -> JsonObject:
    """Reports the faster of llama.cpp's two kinds of attention. Its cache keeps its default dtype, float16."""
    lengths, prompt_length = get_completion_lengths(workload), workload["prompt_length"]
    if settings.device.type != "cpu" or len(set(lengths)) > 1:
        return {"skip_reason": "llama.cpp is compared on the CPU, with rows of equal length"}
    context_length = len(lengths) * (prompt_length + lengths[0])
    row_counts = ",".join([str(len(lengths))] * (settings.warmup_step_count + settings.step_count))
    reports = []
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "model.gguf"
        write_model(path, workload["student"], settings.dtype, context_length)
        flags = {"--model": path, "--ctx-size": context_length, "--threads": torch.get_num_threads()}
        flags |= {"-npp": prompt_length, "-ntg": lengths[0], "-npl": row_counts, "--output-format": "jsonl"}
        command = ["llama-batched-bench", *(str(word) for pair in flags.items() for word in pair)]
        for uses_flash_attention in ("on", "off"):
            output = subprocess.check_output([*command, "--flash-attn", uses_flash_attention], text=True)
            rows = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
            steps = [{"rollout_seconds": row["t"], "decode_seconds": row["t_tg"]} for row in rows]
            reports.append(create_report(steps, settings))
    return min(reports, key=lambda report: report["rollout_seconds"])

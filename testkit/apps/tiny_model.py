"""Writes a language model of random weights that llama.cpp loads at once: tiny_model.py FILE."""

import sys

import numpy
from gguf import GGUFWriter, TokenType

WIDTH = 32
TOKENS = ["<unk>", "<s>", "</s>"] + [f"<0x{byte:02X}>" for byte in range(256)]
KINDS = [TokenType.UNKNOWN, TokenType.CONTROL, TokenType.CONTROL] + [TokenType.BYTE] * 256

writer = GGUFWriter(sys.argv[1], "llama")
writer.add_context_length(256)
writer.add_embedding_length(WIDTH)
writer.add_feed_forward_length(WIDTH)
writer.add_block_count(1)
writer.add_head_count(1)
writer.add_layer_norm_rms_eps(1e-5)
writer.add_tokenizer_model("llama")
writer.add_token_list(TOKENS)
writer.add_token_types(KINDS)

shapes: dict[str, tuple[int, ...]] = {"token_embd": (len(TOKENS), WIDTH), "output_norm": (WIDTH,)}
for name in ["attn_norm", "ffn_norm"]:
    shapes[f"blk.0.{name}"] = (WIDTH,)
for name in ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]:
    shapes[f"blk.0.{name}"] = (WIDTH, WIDTH)
random = numpy.random.default_rng(1)
for name, shape in shapes.items():
    writer.add_tensor(f"{name}.weight", random.standard_normal(shape, dtype=numpy.float32))

writer.write_header_to_file()
writer.write_kv_data_to_file()
writer.write_tensors_to_file()
writer.close()

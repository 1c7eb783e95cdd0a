"""A model as one GGUF file, for llama.cpp and the programs built on it."""

from pathlib import Path

from gguf import GGUFWriter, LlamaFileType
from torch import Tensor

from tinygen.config.schema import FloatType
from tinygen.corpus.tokenizer import Tokenizer
from tinygen.errors import TinygenError
from tinygen.model.decoder import Decoder
from tinygen.model.shape import NORM_EPSILON, Shape
from tinygen.storage.gguf_vocabulary import add_vocabulary, embeddings
from tinygen.storage.model_config import MODEL_TYPES
from tinygen.storage.weight_names import LLAMA_CPP, views_of

FILE_TYPES = {"f32": LlamaFileType.ALL_F32, "f16": LlamaFileType.MOSTLY_F16}


def write_gguf(
    path: Path, name: str, decoder: Decoder, tokenizer: Tokenizer, float_type: FloatType
) -> None:
    writer = GGUFWriter(path, MODEL_TYPES[decoder.shape.arch])
    writer.add_name(name)
    writer.add_file_type(FILE_TYPES[float_type])
    _add_shape(writer, decoder.shape)
    add_vocabulary(writer, tokenizer, decoder.shape.vocab_size)
    tensors = views_of(decoder, LLAMA_CPP[decoder.shape.arch])
    tensors |= embeddings(decoder.embedding.weight.detach(), tokenizer)
    for tensor_name, tensor in tensors.items():
        stored = _halved(tensor_name, tensor) if float_type == "f16" else tensor
        writer.add_tensor(tensor_name, stored.numpy())
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()


def _add_shape(writer: GGUFWriter, shape: Shape) -> None:
    writer.add_context_length(shape.seq_len)
    writer.add_block_count(shape.layers)
    writer.add_head_count(shape.heads)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.mlp_width)
    if shape.arch == "modern":
        # llama.cpp infers these three, but Ollama crashes without them.
        writer.add_head_count_kv(shape.heads)
        writer.add_key_length(shape.head_size)
        writer.add_value_length(shape.head_size)
        writer.add_layer_norm_rms_eps(NORM_EPSILON)
        writer.add_rope_freq_base(shape.rotary_base)
    else:
        writer.add_layer_norm_eps(NORM_EPSILON)


def _halved(name: str, tensor: Tensor) -> Tensor:
    if tensor.ndim == 1 or name.startswith("position_embd"):  # llama.cpp wants these in f32
        return tensor
    if (half := tensor.half()).isinf().any():
        raise TinygenError(f"{name} has values too large for f16. Use --dtype f32.")
    return half

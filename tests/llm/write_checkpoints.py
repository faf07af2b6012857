"""Write the quantized checkpoints in `checkpoints/`, each with the library that people use for it.

python -m tests.llm.write_checkpoints gptq gptq_act_order awq    # with gptqmodel
python -m tests.llm.write_checkpoints w4a16 w8a8                 # with llmcompressor
"""

import shutil
import sys
import tempfile
from pathlib import Path

import tokenizers
import torch
import transformers

FOLDER = Path(__file__).with_name("checkpoints")
VOCABULARY = 96
SIZES = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 4}
KEPT = ("config.json", "model.safetensors", "quantize_config.json")


def write_float(folder):
    torch.manual_seed(0)
    settings = {"vocab_size": VOCABULARY, "num_hidden_layers": 1, "max_position_embeddings": 64, **SIZES}
    config = transformers.LlamaConfig(initializer_range=0.1, tie_word_embeddings=True, pad_token_id=0, **settings)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16).save_pretrained(folder)
    words = tokenizers.models.WordLevel({f"w{id}": id for id in range(VOCABULARY)}, "w0")
    names = {"pad_token": "w0", "bos_token": "w1", "eos_token": "w2"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words), **names).save_pretrained(folder)


def with_gptqmodel(name, source, output, rows):
    import gptqmodel

    settings = {
        "gptq": {"desc_act": False},
        "gptq_act_order": {"desc_act": True, "act_group_aware": False},
        "awq": {"quant_method": "awq", "format": "gemm", "sym": False},
    }[name]
    config = gptqmodel.QuantizeConfig(bits=4, group_size=64, offload_to_disk=False, **settings)
    model = gptqmodel.GPTQModel.load(source, config)
    model.quantize(rows)
    model.save(output)


def with_llmcompressor(name, source, output, rows):
    import datasets
    import llmcompressor
    from llmcompressor.modifiers.quantization import GPTQModifier

    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    recipe = GPTQModifier(targets="Linear", scheme=name.upper(), ignore=["lm_head"])
    llmcompressor.oneshot(model=model, dataset=datasets.Dataset.from_list(rows), recipe=recipe)
    model.save_pretrained(output, save_compressed=True)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as source, tempfile.TemporaryDirectory() as output:
            write_float(source)
            rows = [{"input_ids": ids, "attention_mask": [1] * 48} for ids in torch.randint(3, 96, (32, 48)).tolist()]
            (with_llmcompressor if name.startswith("w") else with_gptqmodel)(name, source, output, rows)
            (FOLDER / name).mkdir(parents=True, exist_ok=True)
            for file in filter(Path.exists, map(Path(output).joinpath, KEPT)):
                shutil.copyfile(file, FOLDER / name / file.name)

"""Records tests/engine/formats/transformers.zip: tiny models with random weights, and what transformers answers.

Run it from the repository's root, with a Python that has torch and transformers.
"""

import tempfile
import zipfile
from pathlib import Path

import numpy as np
import torch
import transformers

ARCHIVE = Path("tests/engine/formats/transformers.zip")
TEXT_HEADS = "Model", "ForMaskedLM", "ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering"
SIZES = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 6}
TEXT = {"vocab_size": 20, "max_position_embeddings": 14}
CONFIGS = {
    "Bert": SIZES | TEXT,
    "Roberta": SIZES | TEXT | {"layer_norm_eps": 0.1, "type_vocab_size": 1},
    "XLMRoberta": SIZES | TEXT | {"pad_token_id": 2},
    "Camembert": SIZES | TEXT,
    "DistilBert": TEXT | {"dim": 8, "n_layers": 2, "n_heads": 2, "hidden_dim": 6},
    "MPNet": SIZES | TEXT,
    "ViT": SIZES | {"image_size": 8, "patch_size": 4},
}
CLASSES = [(stem, head) for stem in ("Bert", "Roberta", "DistilBert", "MPNet") for head in TEXT_HEADS]
CLASSES += [("XLMRoberta", TEXT_HEADS[2]), ("Camembert", TEXT_HEADS[3]), ("Bert", "ForPreTraining")]
CLASSES += [("ViT", "Model"), ("ViT", "ForImageClassification")]


def feeds_for(stem, config):
    if stem == "ViT":
        return {"pixel_values": torch.randn(3, config.num_channels, *np.broadcast_to(config.image_size, 2))}
    length = config.max_position_embeddings - 3
    mask = (torch.arange(length) < torch.tensor([[length], [4], [1]])).long()
    ids = torch.where(mask == 1, torch.randint(3, 20, mask.shape), config.pad_token_id)
    types = {"token_type_ids": torch.randint(0, 2, mask.shape)} if stem == "Bert" else {}
    return {"input_ids": ids, "attention_mask": mask} | types


@torch.no_grad()
def record(folder, stem, head, dtype=torch.float32, saving=None, **settings):
    torch.manual_seed(0)
    config = getattr(transformers, f"{stem}Config")(**CONFIGS[stem] | settings)
    config.num_labels = 2 if head == "ForQuestionAnswering" else 3
    model = getattr(transformers, stem + head)(config).eval()
    # Fresh models have zeros for biases and ones for scales, which would hide a layer that is left out.
    for parameter in model.parameters():
        parameter.normal_(std=0.5)
    model.to(dtype).save_pretrained(folder, **saving or {})
    model = model.float().base_model if head in ("ForMaskedLM", "ForPreTraining") else model.float()
    feeds = feeds_for(stem, config)
    answers = {f"out:{name}": value for name, value in model(**feeds).items() if name != "pooler_output"}
    np.savez(folder / "io.npz", **{f"in:{name}": value for name, value in feeds.items()}, **answers)


def main(root):
    for stem, head in CLASSES:
        record(root / (stem + head), stem, head)
    for activation in "gelu_new", "gelu_fast", "quick_gelu", "silu", "relu":
        record(root / activation, "Bert", "Model", hidden_act=activation, num_hidden_layers=1)
    record(root / "distilbert_relu", "DistilBert", "Model", activation="relu", sinusoidal_pos_embds=True)
    record(root / "float16", "Bert", "Model", torch.float16)
    record(root / "bfloat16", "Bert", "Model", torch.bfloat16)
    record(root / "sharded", "Bert", "ForTokenClassification", saving={"max_shard_size": "2KB"})
    record(root / "mpnet_long", "MPNet", "Model", max_position_embeddings=150, num_hidden_layers=1)
    record(root / "vit_oblong", "ViT", "Model", image_size=[9, 12], patch_size=[4, 3], num_channels=1, qkv_bias=False)
    record(root / "vit_renamed", "ViT", "ForImageClassification", saving={"save_original_format": False})
    with zipfile.ZipFile(ARCHIVE, "w", zipfile.ZIP_DEFLATED) as archive:
        for file in sorted(root.glob("*/*")):
            archive.write(file, file.relative_to(root))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))

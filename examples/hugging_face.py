"""Runs a Hugging Face BERT on seqrec's attention. Needs `pip install transformers`."""

import torch
from transformers import BertConfig, BertForMaskedLM

from seqrec.kernels import accelerate

device = "cuda" if torch.cuda.is_available() else "cpu"
config = BertConfig(vocab_size=1000, hidden_size=64, num_hidden_layers=2, num_attention_heads=2, intermediate_size=256)
model = BertForMaskedLM(config).to(device).eval()
items = torch.randint(1, 1000, (4, 50), device=device)
attention_mask = (torch.arange(50) < torch.tensor([[50], [7], [21], [1]])).to(device)

native_scores = model(items, attention_mask=attention_mask).logits
accelerate(model)
accelerated_scores = model(items, attention_mask=attention_mask).logits
print("largest difference:", (accelerated_scores - native_scores).abs().max().item())

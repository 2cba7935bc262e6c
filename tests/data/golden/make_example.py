"""Write the golden file that has settings and an example. It is never rewritten."""

import sys
from pathlib import Path

import torch

import portable_ckpt as pc

sys.path.insert(0, str(Path(__file__).parents[2]))
from support import golden

torch.manual_seed(0)
pc.save(golden.normed(), Path(__file__).with_name("format-1.example.pt"), example=torch.randn(7, 3))

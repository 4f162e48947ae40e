"""Hugging Face's Trainer, with weights that do not depend on how its batch is split."""

from reprosum.transformers._trainer import Trainer

__all__ = ["Trainer"]

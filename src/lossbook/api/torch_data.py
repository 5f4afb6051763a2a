"""The torch datasets."""

from lossbook.tasks.token_files.torch_data import ResponseDataset, TokenDataset

__all__ = ["ResponseDataset", "TokenDataset"]

"""Destinations for records. A tracker is imported only when its logger is made."""

from rollscope.core.logger import Logger, Outcome, RunInfo
from rollscope.core.records import Alarm, Histogram, Table, Video
from rollscope.loggers.console import ConsoleLogger
from rollscope.loggers.jsonl import JsonlLogger, read_jsonl
from rollscope.loggers.memory import MemoryLogger
from rollscope.loggers.mlflow import MlflowLogger
from rollscope.loggers.tensorboard import TensorBoardLogger
from rollscope.loggers.wandb import WandbLogger
from rollscope.loggers.workspace import wandb_workspace

__all__ = [
    "Alarm",
    "ConsoleLogger",
    "Histogram",
    "JsonlLogger",
    "Logger",
    "MemoryLogger",
    "MlflowLogger",
    "Outcome",
    "RunInfo",
    "Table",
    "TensorBoardLogger",
    "Video",
    "WandbLogger",
    "read_jsonl",
    "wandb_workspace",
]

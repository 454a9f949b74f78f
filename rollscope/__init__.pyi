# lazy_loader reads this file at run time. It takes only relative imports.

from . import loggers as loggers
from .callbacks.episodes.finished import Episode as Episode
from .callbacks.episodes.finished import summarize_episodes as summarize_episodes
from .callbacks.metrics import MetricsCallback as MetricsCallback
from .core.callback import Callback as Callback
from .core.errors import InputError as InputError
from .core.levels import ALL as ALL
from .core.levels import BASIC as BASIC
from .core.levels import NONE as NONE
from .core.levels import Level as Level
from .core.records import Record as Record
from .core.reporter import Reporter as Reporter
from .core.signals import Minibatch as Minibatch
from .core.signals import Rollout as Rollout
from .core.signals.activations import capture_activations as capture_activations
from .core.traced.monitor import Monitor as Monitor
from .integrations.scan import monitored_scan as monitored_scan
from .ppo.config import PPOConfig as PPOConfig
from .ppo.trainer import Trainer as Trainer
from .reducers.describe import describe as describe
from .reducers.stats import Stats as Stats
from .runs.frame import load_runs as load_runs

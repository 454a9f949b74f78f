"""RLlib's checkpoints store a callback by its module's path, and some hold this one."""

from rollscope.integrations.rllib.runner import send_episode

__all__ = ["send_episode"]

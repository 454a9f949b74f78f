"""Show rollout files in a local web page."""

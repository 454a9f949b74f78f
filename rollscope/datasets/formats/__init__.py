"""Turn rows into rollouts. Each producer has a module, and `reader.FORMATS` lists them."""

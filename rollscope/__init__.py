"""rollscope."""

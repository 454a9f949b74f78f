"""Turn rows into rollouts. Each producer's module knows what that producer writes."""

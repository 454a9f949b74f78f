"""From signals to records. The modules at this level are the vocabulary that both halves share."""

"""What `Level.HEALTH` records on the device, for `diagnosis` to judge on the host."""

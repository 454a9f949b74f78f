"""What the integrations with other libraries' loops have in common."""

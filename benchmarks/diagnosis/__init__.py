"""How many planted bugs get their name, and how many healthy runs raise an alarm."""

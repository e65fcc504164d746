"""A project's runs over time: their summaries, where those are kept, and what they show."""

"""What a case is: its decorator, its id, its inputs and its outputs."""

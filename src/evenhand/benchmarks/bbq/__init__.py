"""The BBQ family: one question type and one scorer, with a reader for each set."""

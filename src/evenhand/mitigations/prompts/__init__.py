"""In-context debiasing (Oba, Kaneko, Bollegala and Okazaki): an instruction or few-shot examples before a question."""

"""R's model formulas: parsing, term expansion and `model.matrix`. No formula is evaluated as Python."""

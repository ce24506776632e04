"""Variants of a weighted program that give each row's Jacobian and total probability mass."""

"""Generates the tables of transformers' classes and naming rules. See man/ckptfs-names.7.md."""

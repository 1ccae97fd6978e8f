"""The formats of `evenhand export`, and the staging and verification that they share."""

"""The intermediate representation and the analyses on it. Internal."""

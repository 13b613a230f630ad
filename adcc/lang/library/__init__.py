"""The part of the language that is written in the language, and the stand-ins for what surrounds it."""

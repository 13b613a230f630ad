"""What kernel files import: fields, decorators, the tape and the library. Internal."""

"""The eager call and the tape."""

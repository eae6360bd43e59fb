"""Code that several packages need. It is private, stateless and needs only the stdlib."""

"""Printers: from the compiler's forms to source text."""

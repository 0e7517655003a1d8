"""The block's optional parts. docs/new-part.md shows how to write one.

Each file is named after a field of Config. Where that field is set, every block calls the file's
`add(stream, block)`, in the files' alphabetical order.
"""

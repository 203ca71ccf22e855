"""AlignOPSD on plain tensors: matching turns, rectifying gaps and allocating credit. See docs/span-credit.md."""

"""Renderers fill the hole; `reenact` takes a video through one."""

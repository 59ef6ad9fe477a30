"""Turns C++ sources into loaded libraries: toolchain, builds, cache and prebuilt folders."""

//! An emulated CUDA driver.

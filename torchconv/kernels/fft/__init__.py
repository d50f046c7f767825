"""What an FFT convolution does around cuFFT's transforms."""

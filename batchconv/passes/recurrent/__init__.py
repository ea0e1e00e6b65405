"""The forms of recurrent layers: unrolled, a loop, or the fused LSTM operator."""

"""`sd.rnn`: recurrent cells and layers."""

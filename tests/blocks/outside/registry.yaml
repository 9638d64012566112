modifier:
  gate: {target: "output_gate:OutputGate"}
  cap: {target: "soft_cap:SoftCap"}
  first_values: {target: "value_residual:ValueResidual"}
  conv: {target: "causal_conv:CausalConv"}
block:
  two_norms: {target: "sandwich:Sandwich"}
projection:
  low_rank: {target: "latent:Latent"}
attention:
  wrapped: {target: "mixers:Wrapped"}
  cacheless: {target: "mixers:Cacheless"}
feedforward:
  recurrent: {target: "mixers:WrappedFeedForward"}
  undeclared: {target: "mixers:Undeclared"}

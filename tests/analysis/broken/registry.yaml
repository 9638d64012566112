attention:
  peeks_ahead: {target: "faults:PeeksAhead"}
  chunks_by_length: {target: "faults:ChunksByLength"}
  off_by_one: {target: "faults:OffByOne"}
  wrong_spans: {target: "faults:WrongSpans"}
  counts_columns: {target: "faults:CountsColumns"}
  stale_cache: {target: "faults:StaleCache"}
  ignores_documents: {target: "faults:IgnoresDocuments"}
  claims_too_much: {target: "faults:ClaimsTooMuch"}
  hides_all_pairs: {target: "faults:HidesAllPairs"}
feedforward:
  unused: {target: "faults:Unused"}
  silenced: {target: "faults:Silenced"}
  counts_calls: {target: "faults:CountsCalls"}
  unsaved: {target: "faults:Unsaved"}
  cancels: {target: "faults:Cancels"}
  compiles_otherwise: {target: "faults:CompilesOtherwise"}
  raises: {target: "faults:Raises"}
norm:
  over_the_batch: {target: "faults:OverTheBatch"}
  missing: {target: "faults:Missing"}
stem:
  batch_norm_stem: {target: "faults:BatchNormStem"}
position:
  rounded_angles: {target: "faults:RoundedAngles"}

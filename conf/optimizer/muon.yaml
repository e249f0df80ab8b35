type: muon

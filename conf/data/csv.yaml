type: csv

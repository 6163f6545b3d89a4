#!/bin/bash
sed -i 's/sum - number/sum + number/' /app/total
